import os
import ssl

from egressproxy.errors import EgressError


class UpstreamFailure(EgressError):
    """The destination was allowed but could not be reached. It is answered with 502 or 504, and is not a block."""

    def __init__(self, message: str, status: int = 502) -> None:
        super().__init__(message)
        self.status = status

    @classmethod
    def of(cls, error: BaseException, authority: str) -> "UpstreamFailure":
        if isinstance(error, TimeoutError):
            return cls(f"{authority} did not answer in time", 504)
        if isinstance(error, ssl.SSLCertVerificationError):
            reason = error.verify_message.rstrip(".")
            return cls(
                f"the certificate of {authority} is not trusted: {reason} (a company CA goes in tls.upstream_ca)"
            )
        if isinstance(error, ssl.SSLError):
            return cls(f"TLS with {authority} failed: {error.reason or error}")
        if isinstance(error, OSError) and error.errno:
            return cls(f"cannot connect to {authority}: {os.strerror(error.errno)}")
        return cls(f"the connection to {authority} failed: {str(error) or type(error).__name__}")

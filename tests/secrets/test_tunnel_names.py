import base64
import random
import string
import uuid

import pytest

from egressproxy.secrets.tunnel import Flood, encoded_data


def cloud_names(rng):
    """What stands under the wildcard in the names that CDNs and cloud services hand out."""

    def some(count, alphabet=string.ascii_lowercase + string.digits):
        return "".join(rng.choices(alphabet, k=count))

    def hexadecimal(count):
        return some(count, "0123456789abcdef")

    return [
        f"d{some(13)}",
        f"rr3---sn-{some(8)}",
        f"docker-images-prod.{hexadecimal(32)}.r2",
        f"{some(32)}.lambda-url.us-east-1",
        f"{hexadecimal(32).upper()}.gr7.us-east-1.eks",
        f"{hexadecimal(32)}-{some(10, string.digits)}.us-east-1.elb",
        f"vpce-{hexadecimal(17)}-{some(8)}.s3.us-east-1.vpce",
        f"search-logs-{some(26, string.ascii_lowercase + '234567')}.eu-west-1.es",
        f"{some(12, string.digits)}.dkr.ecr.ap-southeast-2",
        f"{uuid.UUID(int=rng.getrandbits(128))}",
        f"{hexadecimal(24)}--my-documentation-site",
        f"{hexadecimal(40)}.preview",
        f"my-app-git-feature-new-checkout-flow-{some(9)}-acme",
        f"{hexadecimal(8)}{hexadecimal(12)}-{hexadecimal(4)}.ssl.cf2",
        "prod-registry-k8s-io-us-east-1.s3.dualstack.us-east-1",
        "github-production-release-asset-2e65be.s3",
        "productionresultssa12.blob.core",
        "thisisaverylongstorageaccountname.privatelink.blob.core",
        "xn--mnchen-3ya",
        "ec2-203-0-113-25.compute-1",
    ]


def test_the_names_of_cdns_and_cloud_services_pass():
    rng = random.Random(0)
    assert [name for _ in range(200) for name in cloud_names(rng) if encoded_data(name)] == []


def labels(text, size=50):
    text = text.rstrip("=")
    return ".".join(text[at : at + size] for at in range(0, len(text), size))


ENCODERS = {
    "hex": lambda data: data.hex(),
    "base32": lambda data: base64.b32encode(data).decode().lower(),
    "base64url": lambda data: base64.urlsafe_b64encode(data).decode(),
}


@pytest.mark.parametrize("encoding", ENCODERS)
@pytest.mark.parametrize("size", [15, 32, 63])
def test_encoded_text_and_long_random_data_are_noticed(encoding, size):
    encode, rng = ENCODERS[encoding], random.Random(1)
    assert encoded_data(labels(encode(b"user=alice pw=x1"), size))
    missed = [data for data in (rng.randbytes(32) for _ in range(300)) if not encoded_data(labels(encode(data), size))]
    assert len(missed) <= 15  # Short random labels are sometimes pronounceable.


def test_a_flood_is_cut_off_while_known_names_and_other_askers_go_on():
    flood = Flood()
    admitted = [flood.admits("a", "cdn.test", f"n{number}", 3, 60, now=0) for number in range(5)]
    assert admitted == [True, True, True, False, False]
    assert flood.admits("a", "cdn.test", "n1", 3, 60, now=30)
    assert flood.admits("b", "cdn.test", "n4", 3, 60, now=30)
    assert flood.admits("a", "other.test", "n4", 3, 60, now=30)
    assert flood.admits("a", "cdn.test", "n4", 3, 60, now=61)

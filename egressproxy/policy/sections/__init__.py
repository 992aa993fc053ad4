"""One module for each top-level key of the policy: a frozen dataclass and its `parse`."""

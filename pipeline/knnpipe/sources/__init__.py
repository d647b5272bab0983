"""Every input as a shape, a dtype, a layout, "read rows a..b" and a fingerprint."""

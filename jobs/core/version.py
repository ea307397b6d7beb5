"""The version of Tailrace, which stores record. It is known without an installed package."""

VERSION = "0.3.0"

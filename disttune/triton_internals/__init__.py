"""All that disttune assumes of Triton's insides. Importing this doesn't import Triton, which may be in mid-import."""

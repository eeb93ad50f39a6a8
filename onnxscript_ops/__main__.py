"""`python -m onnxscript_ops`."""

import sys

from onnxscript_ops.cli import main

if __name__ == "__main__":
    sys.exit(main())

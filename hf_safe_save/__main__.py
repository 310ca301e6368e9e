import sys

from hf_safe_save.cli import main

if __name__ == "__main__":
    sys.exit(main())

import sys

from inplace_check.cli import main

sys.exit(main())

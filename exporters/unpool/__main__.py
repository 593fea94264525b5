import sys

from unpool.cli import main

sys.exit(main())

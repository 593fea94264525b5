import sys

from unpool.commands.main import main

sys.exit(main())

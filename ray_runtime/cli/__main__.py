import sys

from ray_runtime.cli import main

sys.exit(main())

"""`python -m bids_app` is the `connectomap` command."""

from bids_app.cli import main

raise SystemExit(main())

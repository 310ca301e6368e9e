"""`merge`: an adapter and its base become one ordinary model, a module at a time. Start in merge.py."""

import importlib.util

# verl's pins do not fit the newest libraries. `make test-oldest` names these files, and a file that
# is named is collected in any case.
collect_ignore_glob = [] if importlib.util.find_spec("verl") else ["test_*.py"]

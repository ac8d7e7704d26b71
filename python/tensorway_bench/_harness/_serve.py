"""The program that a `Process` runs."""

from tensorway_bench._harness._process import serve

if __name__ == "__main__":
    serve()

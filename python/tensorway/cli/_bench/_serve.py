"""The program that a `Process` runs."""

from tensorway.cli._bench._process import serve

if __name__ == "__main__":
    serve()

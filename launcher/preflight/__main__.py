"""Print the reference page of the checks."""

from launcher.preflight.findings import reference

if __name__ == "__main__":
    print(reference(), end="")

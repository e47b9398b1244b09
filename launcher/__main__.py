"""`python -m launcher`, which is also what torchrun and accelerate start."""

from launcher.cli import main

if __name__ == "__main__":
    main()

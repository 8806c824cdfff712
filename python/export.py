"""`yolo-kernels export`, as a program. Its code is in yolo_kernels/cli/export.py."""

from yolo_kernels import cli
from yolo_kernels.terminal import run_program

main = cli.load("export").main

if __name__ == "__main__":
    run_program(main)

.PHONY: build demo examples test soak fuzz bench lint lab

build:
	cargo build --release

demo:
	@scripts/demo

examples:
	@scripts/examples

test:
	@scripts/test

# Both lanes, with the sizes and the tests that `make test` has no time for.
soak:
	@SOAK=1 scripts/test firecracker qemu

fuzz:
	@scripts/fuzz

bench:
	@scripts/bench

lint:
	@scripts/test lint

# Through the environment and unexpanded, so that CMD reaches the lab's shell as it was typed.
unexport CMD
lab: export LAB_COMMAND = $(value CMD)
lab:
	@scripts/lab "$$LAB_COMMAND"

.PHONY: build demo test soak lint lab

build:
	cargo build --release

demo:
	@scripts/demo

test:
	@scripts/test

# On the lab host, `make test` leaves out the tests that do not depend on the VMM. This runs them too.
soak:
	@WHOLE_SUITE=1 scripts/test firecracker

lint:
	@scripts/test lint

# Through the environment and unexpanded, so that CMD reaches the lab's shell as it was typed.
unexport CMD
lab: export LAB_COMMAND = $(value CMD)
lab:
	@scripts/lab "$$LAB_COMMAND"

.PHONY: build dist installs demo examples test soak deployments fuzz bench lint lab

build:
	cargo build --release

dist:
	@scripts/dist

installs:
	@scripts/installs

demo:
	@scripts/demo

examples:
	@scripts/examples

test:
	@scripts/test

# The sizes, the tests and the lane that `make test` has no time for.
# The parts run one after another, because the lab host misses the server's timeouts if it has to share its core.
soak:
	@SOAK=1 scripts/test qemu
	@scripts/test alone
	@SOAK=1 scripts/test cluster
	@SOAK=1 scripts/test firecracker

deployments:
	@scripts/deployments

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

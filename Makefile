.PHONY: build demo test lint lab

build:
	cargo build --release

demo:
	@scripts/demo

test:
	@scripts/test

lint:
	@scripts/test lint

# Through the environment and unexpanded, so that CMD reaches the lab's shell as it was typed.
unexport CMD
lab: export LAB_COMMAND = $(value CMD)
lab:
	@scripts/lab "$$LAB_COMMAND"

FROM tasks
ARG SIZE=4
WORKDIR /app
RUN echo '#include <stdio.h>\nint main(void) { int *n = 0; *n = SIZE; printf("%d\\n", *n); }' > main.c
RUN printf 'main: main.c\n\ttcc -DSIZE=%s -o main main.c\n' "$SIZE" > Makefile && make

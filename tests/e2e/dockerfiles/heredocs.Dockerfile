FROM tools
ENV NAME=world
RUN <<EOF
# A comment that the shell reads.
echo "hello $NAME" \
    again >/tmp/script
EOF
RUN cat <<ONE >/tmp/one && cat <<-'TWO' >/tmp/two
$NAME
ONE
	$NAME
	TWO
COPY <<EOF /tmp/expanded
hello ${NAME}
EOF
COPY --chmod=755 --chown=app <<"first" <<-second /srv/
hello ${NAME}
first
	indented
second

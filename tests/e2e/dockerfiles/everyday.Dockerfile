# One of each thing, in as few steps as can be.
ARG BASE=tools
FROM $BASE AS maker
ARG GREETING=default
SHELL ["/bin/sh", "-euc"]
RUN <<EOF
mkdir -p /out/sub
echo "$GREETING $-" >/out/sub/greeting
chown app:extra /out/sub/greeting
ln -s sub/greeting /out/link
EOF

FROM tools AS unneeded
RUN false

FROM tools
ENV HOME_OF=/srv MODE="very quick"
USER app
WORKDIR $HOME_OF/app
COPY --chown=app:app . .
COPY --from=maker /out ../made/
ADD archives/gzip /unpacked
RUN ["sh", "-c", "echo $(id -u) $PWD $MODE ${GREETING:-none} >ran"]
ENTRYPOINT ["echo", "$MODE"]
CMD one two

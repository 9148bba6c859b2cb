ARG BASE=nothing
ARG FLAVOUR=plain
FROM --platform=linux/amd64 ${BASE} AS parent
ENV INHERITED=yes
WORKDIR /work
RUN mkdir -p tree/empty && echo one >tree/a.txt && echo two >tree/b.txt && ln tree/a.txt tree/hard \
    && ln -s /nowhere tree/dangling && chown -R app:extra tree && chmod 4750 tree/b.txt && ln -s tree alias
CMD ["inherited"]

FROM parent AS child
ARG FLAVOUR
WORKDIR below/../beside
RUN echo "$INHERITED $FLAVOUR $PWD" >seen && rm ../tree/hard

FROM scratch AS squashed
COPY --from=child / /

FROM scratch AS wanted
COPY --from=tools /bin/probe /bin/
COPY --from=0 /work/tree /whole
COPY --from=parent /work/tree/?.txt /some/
COPY --from=parent --chown=5:6 work/alias/ /followed
COPY --from=squashed /work/beside/seen /seen
ENTRYPOINT ["/bin/probe"]

FROM tools
RUN false

# Every pattern begins with **, because this buildah matches from the root of the context, and Docker from the source.
FROM tools AS first
COPY . /all
RUN chmod 700 /all/src/lib

FROM tools
COPY --parents src/lib/a.py logs/*.log /parents/
COPY --parents src/./lib /pivot/
COPY --exclude=**/lib --exclude=**/*.sh src /without/
COPY --from=first --parents /all/./src/lib/*.py /staged/parents/
COPY --from=first --exclude=**/lib /all/src /staged/without/

tar --one-file-system -cf /backup.tar .

#!/bin/bash
# shellcheck disable=SC2016 # The fields are awk's.
sed -i 's/sum += $3/sum += $2 * $3/' /app/bin/total

#!/usr/bin/env bash
# ./train_sft.sh RECIPE [key=value ...]
# ./train_sft.sh --pretrain MODEL --dataset FILE ...   (ColossalChat's flags; see --help)
set -euo pipefail

here=$(dirname -- "$(readlink -f -- "${BASH_SOURCE[0]}")")
case ${1:---help} in
-*) set -- train-sft "${@:---help}" ;;
esac

for launch in "${VIRTUAL_ENV:-$here/.venv}/bin/launch" "$here/.venv/bin/launch" "$(command -v launch)"; do
    if [[ -x $launch ]]; then
        exec "$launch" "$@"
    fi
done
echo "error: launch is not installed. Run \`make install\` in $here, or activate its environment." >&2
exit 2

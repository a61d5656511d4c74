# inside.sh CHECKPOINTS PYTHON PATH...: what the job would find. Each finding is one word and a number or a text.
say() { echo "trainctl-report {\"$1\": \"$2\"}"; }
checkpoints=$1 python=$2
shift 2

index=0
for path; do
  [ -r "$path" ] || say unseen $index
  index=$((index + 1))
done

if [ -n "$checkpoints" ]; then
  trial=$checkpoints/.trainctl-trial-$TRAINCTL_TRIAL
  if ! error=$({ dd if=/dev/zero of="$trial" bs=4096 count=4 conv=fsync; } 2>&1); then
    command -v dd >/dev/null && say unwritable "$(echo "$error" | sed -n '1s/.*: //p')"
  fi
  rm -f "$trial"
fi

[ -z "$TRAINCTL_WITNESS" ] || [ -e "$TRAINCTL_WITNESS" ] || say unshared ""
[ -z "$TRAINCTL_PORT" ] || ! grep -qs ":$TRAINCTL_PORT 0*:0000 0A" /proc/net/tcp /proc/net/tcp6 || say port_taken ""
say interfaces "$(sed -n 's/^ *\([^ :]*\):.*/\1/p' /proc/net/dev | tr '\n' ' ')"
[ -z "$TRAINCTL_HAS_PEERS" ] || infiniband

say shared_memory "$(df -Pk /dev/shm | sed -n '2s/^[^ ]* *[0-9]* *[0-9]* *\([0-9]*\).*/\1/p')"

if [ -n "$python" ]; then
  if command -v "$python" >/dev/null; then
    say bridge "$("$python" -c 'import importlib.metadata as m; print(m.version("megatron-bridge"))' 2>/dev/null | tail -n 1)"
  else
    say no_python ""
  fi
fi
exit 0

# Reports what a job would find where it runs. inside.rs turns the reports into problems and warnings.
#
# Usage: inside.sh CHECKPOINTS PYTHON PATH...
#
#   CHECKPOINTS          The folder in which to try a write.
#   PYTHON               The Python in which to look for Megatron-Bridge.
#   PATH...              Files that the job should be able to read. One that is unreadable is reported by its index.
#   $TRAINCTL_TRIAL      A unique suffix for the name of the trial file.
#   $TRAINCTL_WITNESS    A file that trainctl has just created. If it is missing, this host does not share its folder.
#   $TRAINCTL_PORT       A port that should be free, as four hexadecimal digits.
#   $TRAINCTL_HAS_PEERS  Set if the job has other nodes, so that InfiniBand matters.
#
# An empty value turns its check off.

# report KEY VALUE
report() { echo "trainctl-report {\"$1\": \"$2\"}"; }
checkpoints=$1 python=$2
shift 2

index=0
for path; do
  [ -r "$path" ] || report unseen $index
  index=$((index + 1))
done

if [ -n "$checkpoints" ]; then
  trial=$checkpoints/.trainctl-trial-$TRAINCTL_TRIAL
  if ! error=$({ dd if=/dev/zero of="$trial" bs=4096 count=4 conv=fsync; } 2>&1); then
    # An image with no dd says nothing about the folder.
    command -v dd >/dev/null && report unwritable "$(echo "$error" | sed -n '1s/.*: //p')"
  fi
  rm -f "$trial"
fi

[ -z "$TRAINCTL_WITNESS" ] || [ -e "$TRAINCTL_WITNESS" ] || report unshared ""
# In these tables, 0A is the state of a listening socket.
[ -z "$TRAINCTL_PORT" ] || ! grep -qs ":$TRAINCTL_PORT 0*:0000 0A" /proc/net/tcp /proc/net/tcp6 || report port_taken ""
report interfaces "$(sed -n 's/^ *\([^ :]*\):.*/\1/p' /proc/net/dev | tr '\n' ' ')"
[ -z "$TRAINCTL_HAS_PEERS" ] || infiniband

# The free space in /dev/shm, in KiB.
report shared_memory "$(df -Pk /dev/shm | sed -n '2s/^[^ ]* *[0-9]* *[0-9]* *\([0-9]*\).*/\1/p')"

if [ -n "$python" ]; then
  if command -v "$python" >/dev/null; then
    print_version='import importlib.metadata as m; print(m.version("megatron-bridge"))'
    report bridge "$("$python" -c "$print_version" 2>/dev/null | tail -n 1)"
  else
    report no_python ""
  fi
fi
exit 0

# Goes before inside.sh, which calls this for a job of several nodes. It reports what NCCL will look for.
infiniband() {
  for port in /sys/class/infiniband/*/ports/*; do
    [ -e "$port" ] || continue
    adapter=${port%/ports/*} state=
    read -r state <"$port/state"
    say ib_port "${adapter##*/} ${port##*/} $state"
  done
  for node in /dev/infiniband/uverbs*; do
    [ -e "$node" ] || continue
    if [ -r "$node" ] && [ -w "$node" ]; then say ib_node open; else say ib_node closed; fi
  done
  for folder in $(IFS=:; echo $LD_LIBRARY_PATH) /usr/lib /usr/lib64 /usr/lib/*-linux-gnu /usr/local/lib; do
    [ ! -e "$folder/libibverbs.so.1" ] || say ib_library ""
  done
  ! { ldconfig -p || /sbin/ldconfig -p; } 2>/dev/null | grep -q libibverbs.so || say ib_library ""
  for variable in $(env | grep -E '^[A-Z]+CCL_(NET|NET_PLUGIN|IB_DISABLE|IB_HCA)=[^ ]*$'); do
    say variable "$variable"
  done
  say memlock "$(ulimit -l)"
  say capabilities "$(sed -n 's/^CapEff:[[:space:]]*//p' /proc/self/status)"
}

# Reports what NCCL needs in order to use InfiniBand: ports, device nodes, libibverbs, its own variables, and the right
# to lock memory. This file is put in front of inside.sh, which defines `report` and calls this function.
infiniband() {
  for port in /sys/class/infiniband/*/ports/*; do
    [ -e "$port" ] || continue
    adapter=${port%/ports/*} state=
    read -r state <"$port/state"
    report ib_port "${adapter##*/} ${port##*/} $state"
  done
  for node in /dev/infiniband/uverbs*; do
    [ -e "$node" ] || continue
    if [ -r "$node" ] && [ -w "$node" ]; then report ib_node open; else report ib_node closed; fi
  done
  for folder in $(IFS=:; echo $LD_LIBRARY_PATH) /usr/lib /usr/lib64 /usr/lib/*-linux-gnu /usr/local/lib; do
    [ ! -e "$folder/libibverbs.so.1" ] || report ib_library ""
  done
  ! { ldconfig -p || /sbin/ldconfig -p; } 2>/dev/null | grep -q libibverbs.so || report ib_library ""
  for variable in $(env | grep -E '^[A-Z]+CCL_(NET|NET_PLUGIN|IB_DISABLE|IB_HCA)=[^ ]*$'); do
    report variable "$variable"
  done
  report memlock "$(ulimit -l)"
  report capabilities "$(sed -n 's/^CapEff:[[:space:]]*//p' /proc/self/status)"
}

#!/usr/bin/env bash
# A throw-away SLURM cluster on one Linux machine, for tests. It needs root and /dev/fuse, but no systemd or cgroups.
#
#   cluster.sh install               install Debian's packages
#   cluster.sh start | stop
#   cluster.sh run HOST COMMAND...   run a command in /srv, with a fresh environment
#   cluster.sh root HOST             print the path under which this machine sees a host's files
#   cluster.sh power-off NODE        the other hosts are told nothing, so the node's file locks stay for a while
#   cluster.sh power-on NODE
#   cluster.sh freeze NODE           stop all of its processes
#   cluster.sh thaw NODE             let them go on, except for SLURM's, which kill a replaced task or its successor
#   cluster.sh unplug | plug NODE    pull its network cable, or put that back
#
# The hosts are ctl (the switch, slurmctld and the file server), login, and the nodes n1, n2 and n3. Each is a set of
# namespaces, with its own network, host name, processes, /tmp and /run. The network has no route to this machine or
# beyond. All hosts but ctl share /srv through MooseFS, a network file system with a cache on each host.
#
# Settings:
#   CLUSTER_DIR      The folder for state and logs. Every call needs it.
#   CLUSTER_VISIBLE  Folders that the hosts see even if they lie under /tmp or /srv, separated by colons.
set -euo pipefail
PATH=$PATH:/usr/sbin
SELF=$(realpath "$0")
STATE=$(realpath -m "${CLUSTER_DIR:-.}")/state
STATE_INSIDE=/run/cluster # The same folder, as the hosts see it.
NETWORK=10.99.0
declare -A ADDRESS=([ctl]=$NETWORK.1 [login]=$NETWORK.2 [n1]=$NETWORK.11 [n2]=$NETWORK.12 [n3]=$NETWORK.13)

# Each host caches attributes and names for 3 seconds. It also caches "no such file", which is harsher than NFS.
MOUNT_OPTIONS=mfsnice=0,mfsallowoomkiller,mfsattrcacheto=3,mfsentrycacheto=3,mfsdirentrycacheto=3,mfsnegentrycacheto=3

die() {
  echo "cluster.sh: $*" >&2
  exit 1
}

# Repeat a command until it succeeds, for a minute at most.
wait_until() {
  for _ in $(seq 300); do
    "$@" &>/dev/null && return
    sleep 0.2
  done
  die "timed out: $*; see the logs in $STATE"
}

# Print the id of a host's first process, or fail if the host is off. Ids get reused, so its name is checked too.
first_process() {
  local pid
  pid=$(cat "$STATE/$1.pid" 2>/dev/null) || return 1
  grep -qaF "$1-of-$STATE" "/proc/$pid/cmdline" 2>/dev/null || return 1
  echo "$pid"
}

is_off() { ! first_process "$1" >/dev/null; }

run() {
  local pid
  pid=$(first_process "$1") || die "$1 is not running"
  nsenter --target "$pid" --net --uts --ipc --mount --pid \
    env -i -C /srv PATH="$PATH" HOME=/tmp/home USER=root LANG=C.UTF-8 SLURM_CONF=$STATE_INSIDE/slurm.conf "${@:2}"
}

# Bind the folders of CLUSTER_VISIBLE that lie in FOLDER, from under one root to under another.
# Usage: bind_visible FOLDER FROM TO
bind_visible() {
  local folders folder
  IFS=: read -ra folders <"$STATE_INSIDE/visible"
  for folder in "${folders[@]}"; do
    if [[ $folder == "$1"/* ]]; then
      mkdir -p "$3$folder"
      mount --rbind "$2$folder" "$3$folder"
    fi
  done
}

# Set a host up from within its new namespaces, and stay as their first process.
init() {
  local host=$1 pid
  read -r pid _ </proc/self/stat # This is still the machine's /proc, so the id is the one seen from outside.
  mount -t proc proc /proc
  mount -t tmpfs -o mode=755 run /run
  mkdir $STATE_INSIDE /run/munge
  mount --bind "$STATE" $STATE_INSIDE
  bind_visible /tmp "" /run/visible
  bind_visible /srv "" /run/visible
  mount -t tmpfs private /tmp
  mount -t tmpfs private /dev/shm
  mount -t tmpfs private /srv
  bind_visible /tmp /run/visible ""
  mount --bind $STATE_INSIDE/hosts /etc/hosts
  mount --bind /dev/null /etc/resolv.conf
  mkdir -p /tmp/home
  hostname "$host"
  ip link set lo up
  echo "$pid" >"$STATE_INSIDE/$host.pid"
  exec -a "$host-of-$STATE" bash -c 'while :; do sleep infinity & wait; done'
}

connect() {
  local host=$1
  if [[ $host == ctl ]]; then
    run ctl ip link add eth0 type bridge
  else
    run ctl ip link del "$host" 2>/dev/null || true # The cable from before a power cut.
    # This enters only ctl's network, as it names the host by a process id of this machine.
    nsenter --target "$(first_process ctl)" --net \
      ip link add "$host" up master eth0 type veth peer name eth0 netns "$(first_process "$host")"
  fi
  run "$host" ip address add "${ADDRESS[$host]}/24" dev eth0
  run "$host" ip link set eth0 up
}

start_services() {
  local host=$1
  run "$host" munged --force --key-file=$STATE_INSIDE/munge.key --log-file=/run/munge/log --seed-file=/run/munge/seed
  if [[ $host == ctl ]]; then
    run ctl mfsmaster -c $STATE_INSIDE/mfs.cfg start
    run ctl mfschunkserver -c $STATE_INSIDE/mfs.cfg start
    run ctl slurmctld -c
    return
  fi
  run "$host" env -C / mfsmount /srv -H ctl -o $MOUNT_OPTIONS
  run "$host" bash -ec "STATE_INSIDE=$STATE_INSIDE; $(declare -f bind_visible); bind_visible /srv /run/visible ''"
  if [[ $host != login ]]; then
    run "$host" slurmd -b
  fi
}

power_on() {
  local host=$1
  is_off "$host" || die "$host is running"
  setsid --fork unshare --net --uts --ipc --mount --pid --fork --propagation private \
    bash "$SELF" init "$host" </dev/null &>>"$STATE/$host.log"
  wait_until first_process "$host"
  connect "$host"
  start_services "$host" </dev/null &>>"$STATE/$host.log"
}

# The cable goes first, so that the others are told nothing. The kernel ends a namespace's processes with its first.
power_off() {
  local pid
  pid=$(first_process "$1") || return 0
  nsenter --target "$pid" --net ip link set eth0 down || true
  kill -KILL "$pid"
  wait_until test ! -e "/proc/$pid/cwd"
}

# Usage: signal_host HOST SIGNAL [PATTERN of the names of processes to leave out]
signal_host() {
  local first pid name
  first=$(first_process "$1") || die "$1 is not running"
  pgrep --list-name --ns "$first" --nslist pid | while read -r pid name; do
    [[ $name == ${3:-} ]] || kill "-$2" "$pid" 2>/dev/null || true
  done
}

configure() {
  local host
  mkdir -p "$STATE"/{slurm,mfs,chunks}
  echo "${CLUSTER_VISIBLE:-}" >"$STATE/visible"
  (umask 077 && head -c 128 /dev/urandom >"$STATE/munge.key")
  echo 127.0.0.1 localhost >"$STATE/hosts"
  for host in "${!ADDRESS[@]}"; do
    echo "${ADDRESS[$host]} $host" >>"$STATE/hosts"
  done

  printf 'MFSM NEW' >"$STATE/mfs/metadata.mfs"
  echo "$NETWORK.0/24 / rw,alldirs,admin,maproot=0:0" >"$STATE/exports"
  echo $STATE_INSIDE/chunks >"$STATE/disks"
  cat >"$STATE/mfs.cfg" <<END
WORKING_USER=root
WORKING_GROUP=root
NICE_LEVEL=0
DISABLE_OOM_KILLER=0
DATA_PATH=$STATE_INSIDE/mfs
EXPORTS_FILENAME=$STATE_INSIDE/exports
HDD_CONF_FILENAME=$STATE_INSIDE/disks
HDD_TEST_SPEED=0
MASTER_HOST=ctl
MATOML_LISTEN_HOST=ctl
MATOCS_LISTEN_HOST=ctl
MATOCL_LISTEN_HOST=ctl
CSSERV_LISTEN_HOST=ctl
# A silent host keeps its locks and open files for this many seconds. That outlasts any stall in a test. NFSv4 has 90.
SESSION_SUSTAIN_TIME=600
END

  cat >"$STATE/slurm.conf" <<END
ClusterName=test
SlurmctldHost=ctl
SlurmUser=root
StateSaveLocation=$STATE_INSIDE/slurm
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile=$STATE_INSIDE/slurmctld.log
SlurmdLogFile=$STATE_INSIDE/slurmd-%n.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
MinJobAge=3600
PreemptType=preempt/partition_prio
PreemptMode=REQUEUE

# These are stricter than by default.
JobRequeue=0
MaxArraySize=4

# Jobs start at once, a cancelled job is killed after 2 seconds, and a requeued one may start again after 10.
SchedulerParameters=batch_sched_delay=0,sched_interval=1
KillWait=2
AuthInfo=cred_expire=10

NodeName=n[1-3] CPUs=2 RealMemory=16000
PartitionName=main Nodes=ALL PriorityTier=1 Default=YES
PartitionName=hidden Nodes=ALL PriorityTier=1 Hidden=YES
PartitionName=urgent Nodes=ALL PriorityTier=2
END
}

all_nodes_are_idle() { [[ $(run login sinfo --noheader --partition=main --format='%t %D') == 'idle 3' ]]; }

start() {
  local host
  is_off ctl || die "the cluster is running"
  rm -rf "$STATE"
  configure
  trap 'stop; tail "$STATE"/*.log >&2' EXIT
  for host in ctl login n1 n2 n3; do
    power_on $host
  done
  wait_until all_nodes_are_idle
  run login mfssettrashtime 0 /srv >/dev/null
  wait_until run login dd if=/dev/zero of=.ready count=1 conv=fsync # The file server takes writes after a moment.
  trap - EXIT
}

stop() {
  local host
  for host in n1 n2 n3 login ctl; do
    power_off $host
  done
}

install_packages() {
  apt-get update -qq
  DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \
    slurmctld slurmd slurm-client munge iproute2 procps fuse3 moosefs-master moosefs-chunkserver moosefs-client
}

[[ ${1:-} == install || -n ${CLUSTER_DIR:-} ]] || die "set CLUSTER_DIR to a folder for the cluster's state"
case ${1:-} in
  install) install_packages ;;
  start | stop | run | init) "$@" ;;
  root) echo "/proc/$(first_process "$2")/root" ;;
  power-off) power_off "$2" ;;
  power-on) power_on "$2" ;;
  unplug) run ctl ip link set "$2" down ;;
  plug) run ctl ip link set "$2" up ;;
  freeze) signal_host "$2" STOP ;;
  thaw) signal_host "$2" CONT '@(slurm*|srun)' ;;
  *) die "unknown command; see the top of $SELF" ;;
esac

#!/usr/bin/env bash
# A throw-away one-node SLURM on loopback, for tests. No systemd, no cgroups, no sacct, nothing under /etc.
#
#   eval "$(slurm-node.sh start)"   # start (or reuse) the node and export what the tests need
#   slurm-node.sh status | env | stop
#   slurm-node.sh install           # apt-get install the four Debian packages
#
# Needs root. Settings: SLURM_NODE_DIR (state; no spaces), SLURM_NODE_PORT (uses PORT and PORT+1),
# SLURM_NODE_CPUS, SLURM_NODE_MEM_MB (what the node advertises; nothing is enforced).
set -euo pipefail
PATH=$PATH:/usr/sbin
DIR=${SLURM_NODE_DIR:-${TMPDIR:-/tmp}/slurm-node}
PORT=${SLURM_NODE_PORT:-16817}
CPUS=${SLURM_NODE_CPUS:-4}
MEM=${SLURM_NODE_MEM_MB:-16000}
HOST=$(hostname -s)
export SLURM_CONF=$DIR/slurm.conf

say() { echo "slurm-node: $*" >&2; }
die() { say "$*"; exit 1; }

# Print the pid of daemon $1 if it is alive and was started for this DIR (pids get reused).
pid_of() {
  local pid
  pid=$(cat "$DIR/$1.pid" 2>/dev/null) || return 1
  [[ $(cat "/proc/$pid/comm" 2>/dev/null) == "$1" ]] || return 1
  grep -qaF "$DIR/" "/proc/$pid/cmdline" 2>/dev/null || return 1
  echo "$pid"
}

write_conf() {
  cat >"$SLURM_CONF" <<CONF
ClusterName=test
SlurmctldHost=$HOST(127.0.0.1)
SlurmctldPort=$PORT
SlurmdPort=$((PORT + 1))
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser=root
AuthType=auth/munge
StateSaveLocation=$DIR/state
SlurmdSpoolDir=$DIR/spool
SlurmctldPidFile=$DIR/slurmctld.pid
SlurmdPidFile=$DIR/slurmd.pid
SlurmctldLogFile=$DIR/slurmctld.log
SlurmdLogFile=$DIR/slurmd.log
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
MailProg=/bin/true
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=5
MinJobAge=3600
MaxArraySize=4
# Start jobs at once, and let a requeued job restart after 10 s instead of 120 s.
SchedulerParameters=batch_sched_delay=0,sched_interval=1
AuthInfo=socket=$DIR/munge.sock,cred_expire=10
NodeName=$HOST NodeAddr=127.0.0.1 CPUs=$CPUS RealMemory=$MEM
PartitionName=debug Nodes=ALL Default=YES MaxTime=INFINITE State=UP
CONF
}

start() {
  [[ $(id -u) == 0 ]] || die "needs root"
  for p in munged slurmctld slurmd sbatch; do
    command -v $p >/dev/null || die "$p not found; run: $0 install"
  done
  # NoInAddrAny makes SLURM bind to the address of the host name, so that must be loopback.
  local addr
  addr=$(getent ahostsv4 "$(hostname)" | awk 'NR == 1 {print $1}') || true
  [[ $addr == 127.0.0.1 ]] || die "host name resolves to '$addr', not 127.0.0.1"
  mkdir -p "$DIR"/{state,spool}
  [[ -O $DIR ]] || die "$DIR belongs to another user"
  chmod 755 "$DIR"
  [[ -s $DIR/munge.key ]] || (umask 077; head -c 128 /dev/urandom >"$DIR/munge.key")
  pid_of munged >/dev/null ||
    munged --force --key-file="$DIR/munge.key" --socket="$DIR/munge.sock" --pid-file="$DIR/munged.pid" \
      --log-file="$DIR/munged.log" --seed-file="$DIR/munge.seed" >&2
  if ! pid_of slurmctld >/dev/null; then
    write_conf
    slurmctld -c -f "$SLURM_CONF" >&2
  fi
  pid_of slurmd >/dev/null || slurmd -c -f "$SLURM_CONF" >&2
  local end=$((SECONDS + 30))
  while ((SECONDS < end)); do
    case $(sinfo -h -o %t 2>/dev/null) in idle | mix | alloc) print_env; return ;; esac
    sleep 0.3
  done
  tail -n 5 "$DIR"/slurm*.log >&2
  stop
  die "the node did not come up"
}

stop() {
  local d pid
  if pid_of slurmctld >/dev/null; then
    squeue -h -o %F | sort -u | xargs -r scancel 2>/dev/null || true
    for _ in $(seq 100); do [[ -z $(squeue -h 2>/dev/null) ]] && break; sleep 0.3; done
  fi
  for d in slurmd slurmctld munged; do
    pid=$(pid_of $d) || continue
    kill "$pid"
    for _ in $(seq 100); do grep -qa . "/proc/$pid/cmdline" 2>/dev/null || continue 2; sleep 0.1; done
    kill -9 "$pid"
  done
}

status() {
  local d pid rc=0
  for d in munged slurmctld slurmd; do
    if pid=$(pid_of $d); then echo "$d: running ($pid)"; else echo "$d: stopped"; rc=3; fi
  done
  return $rc
}

print_env() { printf 'export TOKPREP_TEST_SLURM=1 SLURM_CONF=%q\n' "$SLURM_CONF"; }

case ${1:-} in
  start | stop | status) "$1" ;;
  env) print_env ;;
  install)
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends slurmctld slurmd slurm-client munge ;;
  *) die "usage: $0 start|stop|status|env|install" ;;
esac

# What every check can use. Bash reads this file before each script, through BASH_ENV.
#
# The family's script defines `load` and `unload`, and sets:
#   DEV_A, DEV_B  the RDMA devices at the two ends of an exchange
#   GID           the GID index on RoCE, and nothing on InfiniBand
#   DRIVER        the kernel driver that binds to the cards
set -euo pipefail
: "${PARAMETERS=}" "${GID=}" "${PORT_A=1}" "${PORT_B=1}" "${ONE_CARD=}"
source "/rig/scripts/families/$FAMILY.sh"
[[ -z $ONE_CARD ]] || DEV_B=$DEV_A

fail() {
	echo "failed: $*" >&2
	exit 1
}

# await COMMAND...: waits until it succeeds. The check's own timeout bounds the wait.
await() {
	until "$@"; do sleep 0.1; done
}

port_is() {
	[[ -e /sys/class/infiniband/$1/ports/$2/state && $(</sys/class/infiniband/$1/ports/$2/state) == *": $3" ]]
}

await_ports() {
	await port_is "$DEV_A" "$PORT_A" "$1"
	await port_is "$DEV_B" "$PORT_B" "$1"
}

# Loads the drivers with $PARAMETERS, unless they are loaded so already.
up() {
	[[ -e /run/parameters && $(</run/parameters) == "$PARAMETERS" ]] && return
	down
	load $PARAMETERS
	echo "$PARAMETERS" >/run/parameters
	[[ -e /sys/class/infiniband/$DEV_A ]] || fail "the driver did not register $DEV_A"
	await_ports "${FIRST_STATE-ACTIVE}"
}

down() {
	[[ -e /run/parameters ]] || return 0
	rm /run/parameters
	unload
}

listening() {
	grep -qsE ":$(printf %04X "$1") [0:]+ 0A " /proc/net/tcp /proc/net/tcp6
}

# pair PORT SERVER... -- CLIENT...: starts the client once the server listens on that TCP port.
# Both must succeed.
pair() {
	local port=$1 server=()
	shift
	while [[ $1 != -- ]]; do
		server+=("$1")
		shift
	done
	shift
	"${server[@]}" &
	local pid=$!
	until listening "$port"; do
		kill -0 $pid 2>/dev/null || fail "${server[0]} ended before it listened"
		sleep 0.05
	done
	"$@" || fail "the client, $1, exited with $?"
	wait $pid || fail "the server, ${server[0]}, exited with $?"
}

# both_ends PORT COMMAND...: a server on DEV_A and its client on DEV_B. Each stock tool takes -d and -i.
both_ends() {
	local port=$1
	shift
	pair "$port" "$@" -d "$DEV_A" -i "$PORT_A" -- "$@" -d "$DEV_B" -i "$PORT_B" 127.0.0.1
}

# The PCI address of card N, counting from 1.
card() {
	echo "0000:0$1:00.0"
}

# Has the host send one QMP command to QEMU.
monitor() {
	echo "<6>rig: monitor $1" >/dev/kmsg
}

# Pulls card N out, and waits until the kernel has let it go.
unplug() {
	monitor "{\"execute\": \"device_del\", \"arguments\": {\"id\": \"card$1\"}}"
	await test ! -e "/sys/bus/pci/devices/$(card "$1")"
}

# What `--shell` runs.
prompt() {
	echo 5 >/proc/sys/kernel/printk
	echo "Devices: $(ls /sys/class/infiniband 2>/dev/null | xargs). Leave with exit." >/dev/ttyS0
	echo 'source /rig/scripts/lib.sh; set +euo pipefail; PS1="guest# "' >/run/bashrc
	exec bash --rcfile /run/bashrc -i <>/dev/ttyS0 >&0 2>&0
}

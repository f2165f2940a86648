# The kernel's Soft-RoCE on one end of a veth pair. Both ends of an exchange share the one device.
# Its PARAMETERS can give an address instead, for a dummy interface.
DEV_A=rxe0 DEV_B=rxe0 GID=1 DRIVER=rdma_rxe

load() {
	load_rxe
	modprobe rdma_ucm
	if (($#)); then
		modprobe dummy numdummies=0
		ip link add soft0 type dummy
		ip address add "$1" dev soft0
	else
		modprobe veth
		ip link add soft0 type veth peer name soft1
		ip address add 192.0.2.1/24 dev soft0
		ip link set soft1 up
	fi
	ip link set soft0 up
	rdma link add rxe0 type rxe netdev soft0
}

unload() {
	rdma link delete rxe0
	ip link delete soft0
}

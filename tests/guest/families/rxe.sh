# The kernel's Soft-RoCE on one end of a veth pair. Both ends of an exchange share the one device.
DEV_A=rxe0 DEV_B=rxe0 GID=1 DRIVER=rdma_rxe

load() {
	load_rxe
	modprobe -a veth rdma_ucm
	ip link add soft0 type veth peer name soft1
	ip address add 192.0.2.1/24 dev soft0
	ip link set soft0 up
	ip link set soft1 up
	rdma link add rxe0 type rxe netdev soft0
}

unload() {
	rdma link delete rxe0
	ip link delete soft0
}

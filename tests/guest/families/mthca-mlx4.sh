# An InfiniHost card and a ConnectX card on one fabric.
DEV_A=mthca0 DEV_B=mlx4_0 DRIVER=ib_mthca

load() {
	modprobe --ignore-install mlx4_core "$@"
	modprobe -a mlx4_ib ib_mthca ib_umad
}

unload() {
	rmmod ib_mthca mlx4_ib mlx4_core
}

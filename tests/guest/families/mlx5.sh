# ConnectX-4 cards on InfiniBand.
DEV_A=mlx5_0 DEV_B=mlx5_1 DRIVER=mlx5_core EMPTY_GID=7

load() {
	modprobe mlx5_core "$@"
	modprobe -a mlx5_ib ib_umad
}

unload() {
	rmmod mlx5_ib mlx5_core
}

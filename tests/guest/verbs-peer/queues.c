/* Queue pairs that end the program at the first thing that goes wrong. */
#include <err.h>
#include <stdarg.h>
#include <string.h>
#include <sys/mman.h>
#include <time.h>
#include <unistd.h>

#include "peer.h"

void fail(const char *format, ...)
{
	va_list arguments;

	va_start(arguments, format);
	verrx(1, format, arguments);
}

double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

struct queues queues_open(struct ibv_pd *pd, enum ibv_qp_type type, uint32_t qkey, size_t bytes)
{
	const bool reliable = type == IBV_QPT_RC;
	const int remote = IBV_ACCESS_REMOTE_READ | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
	struct ibv_qp_init_attr wish = {
		.send_cq = ibv_create_cq(pd->context, DEPTH, NULL, NULL, 0),
		.recv_cq = ibv_create_cq(pd->context, DEPTH, NULL, NULL, 0),
		.cap = { DEPTH, DEPTH, 1, 1, 0 },
		.qp_type = type,
		.sq_sig_all = 1,
	};
	struct queues queues = {
		.memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0),
	};
	const int access = IBV_ACCESS_LOCAL_WRITE | (reliable ? remote : 0);

	if (!wish.send_cq || !wish.recv_cq || queues.memory == MAP_FAILED ||
	    !(queues.qp = ibv_create_qp(pd, &wish)) ||
	    !(queues.mr = ibv_reg_mr(pd, queues.memory, bytes, access)))
		fail("cannot create the queues: %m");
	modify(&queues,
	       (struct ibv_qp_attr){ .qp_state = IBV_QPS_INIT, .port_num = PORT, .qkey = qkey,
				     .qp_access_flags = remote },
	       IBV_QP_PKEY_INDEX | IBV_QP_PORT | (reliable ? IBV_QP_ACCESS_FLAGS : IBV_QP_QKEY));
	return queues;
}

void modify(const struct queues *queues, struct ibv_qp_attr attributes, int mask)
{
	int error = ibv_modify_qp(queues->qp, &attributes, IBV_QP_STATE | mask);

	if (error)
		fail("cannot go to state %d: %s", attributes.qp_state, strerror(error));
}

void post_receive(const struct queues *queues, uint64_t id, void *into, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)into, length, queues->mr->lkey };
	struct ibv_recv_wr wr = { .wr_id = id, .sg_list = &sge, .num_sge = 1 }, *refused;

	if (ibv_post_recv(queues->qp, &wr, &refused))
		fail("cannot post a receive");
}

void post_send(const struct queues *queues, struct ibv_send_wr wr, void *bytes, uint32_t length)
{
	struct ibv_sge sge = { (uintptr_t)bytes, length, queues->mr->lkey };
	struct ibv_send_wr *refused;

	wr.sg_list = &sge;
	wr.num_sge = 1;
	if (ibv_post_send(queues->qp, &wr, &refused))
		fail("cannot post a request of opcode %d", wr.opcode);
}

bool poll_until(struct ibv_cq *cq, double deadline, struct ibv_wc *wc)
{
	int taken;

	while (!(taken = ibv_poll_cq(cq, 1, wc))) {
		if (now() > deadline)
			return false;
		usleep(500);
	}
	if (taken < 0 || wc->status != IBV_WC_SUCCESS)
		fail("a request failed: %s", taken < 0 ? "bad entry" : ibv_wc_status_str(wc->status));
	return true;
}

struct ibv_wc await(struct ibv_cq *cq)
{
	struct ibv_wc wc;

	if (!poll_until(cq, now() + PATIENCE_SECONDS, &wc))
		fail("no completion came in %d s", PATIENCE_SECONDS);
	return wc;
}

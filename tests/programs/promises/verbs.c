#include "promises.h"

#include <dirent.h>
#include <dlfcn.h>
#include <fcntl.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 4, EACH = 4000 };
static struct link shared;
static atomic_int seen[THREADS * EACH], polled;

static void poll_some(void)
{
	struct ibv_wc all[20];
	int count = ibv_poll_cq(shared.cqs[0], 20, all);

	EXPECT(count >= 0);
	for (int at = 0; at < count; at++, polled++)
		EXPECT(!all[at].status && all[at].opcode == IBV_WC_RDMA_WRITE && !seen[all[at].wr_id - 1]++);
}

static void *post_and_poll(void *first)
{
	for (size_t to = (size_t)first; to < (size_t)first + EACH; to++)
		for (int error; (error = write_bytes(&shared, shared.mr->lkey, 0, to, 1)); poll_some())
			EXPECT(error == ENOMEM);
	while (polled < THREADS * EACH)
		poll_some();
	return NULL;
}

/* Threads share a QP and its CQ. Each request completes once, and each byte arrives. */
void threads(void)
{
	pthread_t all[THREADS];

	shared = open_link(64);
	shared.bytes[0] = 'x';
	for (size_t at = 0; at < THREADS; at++)
		pthread_create(&all[at], NULL, post_and_poll, (void *)(1 + at * EACH));
	for (size_t at = 0; at < THREADS; at++)
		pthread_join(all[at], NULL);
	EXPECT(strlen(shared.bytes) == 1 + THREADS * EACH);
}

/* A list is posted up to its first bad request, and what we lack says so. */
void refusals(void)
{
	struct link link = open_link(4);
	struct ibv_sge sges[3] = {{(uintptr_t)link.bytes, 1, link.mr->lkey}};
	struct ibv_send_wr *bad, sends[6];
	struct ibv_recv_wr *bad_receive, receives[6];

	for (int at = 0; at < 6; at++) {
		sends[at] = (struct ibv_send_wr){at, at < 5 ? &sends[at + 1] : NULL, sges, 1, IBV_WR_SEND, IBV_SEND_SIGNALED};
		receives[at] = (struct ibv_recv_wr){at, at < 5 ? &receives[at + 1] : NULL, sges, 1};
	}
	EXPECT(ibv_post_recv(link.qps[1], receives, &bad_receive) == ENOMEM && bad_receive == &receives[4]);
	sends[1].opcode = 99;
	EXPECT(ibv_post_send(link.qps[0], sends, &bad) == EINVAL && bad == &sends[1]);
	EXPECT(ibv_post_send(link.qps[0], sends + 2, &bad) == ENOMEM && bad == &sends[5]);
	for (uint64_t id = 0; id < 5; id += id ? 1 : 2)
		EXPECT(await(link.cqs[0]).wr_id == id);

	struct ibv_qp_init_attr raw = {.send_cq = link.cqs[0], .recv_cq = link.cqs[0], .qp_type = IBV_QPT_RAW_PACKET};
	EXPECT(!ibv_create_qp(link.pd, &raw) && errno == EOPNOTSUPP);
	EXPECT(!ibv_alloc_td(link.context, &(struct ibv_td_init_attr){0}) && errno == EOPNOTSUPP);
	EXPECT(ibv_query_ece(link.qps[0], &(struct ibv_ece){0}) == EOPNOTSUPP);

	/* NCCL finds its functions so. */
	void *verbs = dlopen("libibverbs.so", RTLD_NOW), *manager = dlopen("librdmacm.so.1", RTLD_NOW);
	EXPECT(dlvsym(verbs, "ibv_alloc_pd", "IBVERBS_1.1") == ibv_alloc_pd && verbs == manager);
}

void unmapped(void)
{
	struct link link = open_link(4);
	char *pages = mmap(NULL, 3 * BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);

	mprotect(pages + BYTES, BYTES, PROT_READ);
	munmap(pages + 2 * BYTES, BYTES);
	EXPECT(!ibv_reg_mr(link.pd, pages, 2 * BYTES + 1, 0) && errno == EFAULT);
	EXPECT(!ibv_reg_mr(link.pd, pages, BYTES + 1, IBV_ACCESS_LOCAL_WRITE) && errno == EFAULT);
	EXPECT(!ibv_reg_mr(link.pd, NULL, 1, 0) && errno == EFAULT);
	EXPECT(ibv_reg_mr(link.pd, pages, 2 * BYTES, 0) && ibv_reg_mr(link.pd, pages, BYTES, IBV_ACCESS_LOCAL_WRITE));
}

/* A child can neither use nor break its parent's objects, and has a card of its own. */
void forked(void)
{
	struct link link = open_link(4);
	int status;

	for (int turn = 1; turn <= 5; turn++) {
		if (!fork()) {
			EXPECT(write_bytes(&link, link.mr->lkey, 0, 1, 1) && !ibv_alloc_pd(link.context));
			EXPECT(!ibv_destroy_qp(link.qps[0]) && !ibv_dereg_mr(link.mr) && !ibv_close_device(link.context));
			link = open_link(4);
			EXPECT(!write_bytes(&link, link.mr->lkey, 0, 1, 1) && !await(link.cqs[0]).status);
			exit(0);
		}
		EXPECT(wait(&status) > 0 && !status);
		link.bytes[0] = turn;
		EXPECT(!write_bytes(&link, link.mr->lkey, 0, 1, 1) && !await(link.cqs[0]).status && link.bytes[1] == turn);
	}
}

void foreign_key(void)
{
	struct link link = open_link(4);
	struct ibv_mr *other = ibv_reg_mr(ibv_alloc_pd(link.context), link.bytes, BYTES, 0);

	EXPECT(!write_bytes(&link, other->lkey, 0, 1, 1) && await(link.cqs[0]).status == IBV_WC_LOC_PROT_ERR);
}

void short_receive(void)
{
	struct link link = open_link(4);
	struct rdma_cm_id ends[] = {{.qp = link.qps[0]}, {.qp = link.qps[1]}};

	EXPECT(!rdma_post_recv(&ends[1], NULL, link.bytes, 10, link.mr));
	EXPECT(!rdma_post_send(&ends[0], NULL, link.bytes, 11, link.mr, IBV_SEND_SIGNALED));
	EXPECT(await(link.cqs[1]).status == IBV_WC_LOC_LEN_ERR && await(link.cqs[0]).status == IBV_WC_REM_INV_REQ_ERR);
}

void destroyed(void)
{
	struct link link = open_link(4);

	EXPECT(ibv_destroy_cq(link.cqs[0]) == EBUSY && ibv_dealloc_pd(link.pd) == EBUSY);
	EXPECT(ibv_destroy_comp_channel(link.channel) == EBUSY);
	EXPECT(!ibv_destroy_qp(link.qps[0]) && write_bytes(&link, link.mr->lkey, 0, 1, 1) == EINVAL);
	EXPECT(ibv_destroy_qp(link.qps[0]) == EINVAL && !ibv_destroy_cq(link.cqs[0]));
	EXPECT(ibv_poll_cq(link.cqs[0], 1, &(struct ibv_wc){0}) < 0);
}

static void *await_event(void *channel)
{
	struct ibv_cq *cq;
	void *end;

	return ibv_get_cq_event(channel, &cq, &end) ? (void *)(long)errno : NULL;
}

static void ignore(int signal)
{
}

/* Two CQs share a channel, whose descriptor acts as the kernel's does. */
void channels(void)
{
	struct link link = open_link(4);
	struct rdma_cm_id ends[] = {{.qp = link.qps[0]}, {.qp = link.qps[1]}};
	struct pollfd readable = {link.channel->fd, POLLIN};
	struct ibv_cq *cq;
	pthread_t thread;
	void *end;

	sigaction(SIGUSR1, &(struct sigaction){.sa_handler = ignore}, NULL);
	pthread_create(&thread, NULL, await_event, link.channel);
	while (pthread_tryjoin_np(thread, &end))
		pthread_kill(thread, SIGUSR1), usleep(1000);
	EXPECT(end == (void *)EINTR);
	pthread_create(&thread, NULL, await_event, link.channel);
	usleep(10000);
	EXPECT(!pthread_cancel(thread) && !pthread_join(thread, &end) && end == PTHREAD_CANCELED);

	fcntl(link.channel->fd, F_SETFL, O_NONBLOCK);
	for (int turn = 0; turn < 500; turn++) {
		EXPECT(await_event(link.channel) == (void *)EAGAIN && !poll(&readable, 1, 0));
		EXPECT(!ibv_req_notify_cq(link.cqs[0], 0) && !ibv_req_notify_cq(link.cqs[1], 0));
		EXPECT(!rdma_post_recv(&ends[1], NULL, link.bytes, 10, link.mr));
		EXPECT(!rdma_post_send(&ends[0], NULL, link.bytes, 10, link.mr, IBV_SEND_SIGNALED));
		for (int heard = 0; heard != 3; heard |= 1 << (long)end) {
			EXPECT(poll(&readable, 1, 20000) == 1 && !ibv_get_cq_event(link.channel, &cq, &end));
			EXPECT(cq == link.cqs[(long)end] && !await(cq).status);
			ibv_ack_cq_events(cq, 1);
		}
	}
	/* An event goes with its CQ. */
	EXPECT(!ibv_req_notify_cq(link.cqs[0], 0) && !write_bytes(&link, link.mr->lkey, 0, 1, 1) && poll(&readable, 1, 20000));
	EXPECT(!ibv_destroy_qp(link.qps[0]) && !ibv_destroy_cq(link.cqs[0]) && !poll(&readable, 1, 0));
}

/* Nothing of a batch is posted if it is aborted, or does not fit. */
void abort_batch(void)
{
	struct link link = open_link(4);
	struct ibv_qp_ex *qp = ibv_qp_to_qp_ex(link.qps[0]);
	const int counts[] = {3, 5, 2};

	for (int turn = 0; turn < 3; turn++) {
		ibv_wr_start(qp);
		for (int at = 0; at < counts[turn]; at++) {
			char letter = 'a' + turn;
			qp->wr_id = turn;
			qp->wr_flags = at == 1 ? IBV_SEND_SIGNALED : 0;
			ibv_wr_rdma_write(qp, link.mr->rkey, (uintptr_t)link.bytes + at);
			ibv_wr_set_inline_data(qp, &letter, 1);
		}
		if (turn)
			EXPECT(ibv_wr_complete(qp) == (turn == 1 ? ENOMEM : 0));
		else
			ibv_wr_abort(qp);
	}
	EXPECT(await(link.cqs[0]).wr_id == 2 && !strcmp(link.bytes, "cc"));
}

static int count_files(void)
{
	DIR *folder = opendir("/proc/self/fd");
	int count = 0;

	while (readdir(folder))
		count++;
	closedir(folder);
	return count;
}

/* Closing a device frees what is left of it. The card has room for 1,024 CQs. */
void many_objects(void)
{
	ibv_close_device(open_link(4).context);
	int files = count_files();

	for (int turn = 0; turn < 600; turn++) {
		struct link link = open_link(4);
		EXPECT(!ibv_close_device(link.context));
		free(link.bytes);
	}
	EXPECT(count_files() == files);
}

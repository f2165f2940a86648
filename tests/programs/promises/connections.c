#include "promises.h"

#include <netdb.h>
#include <signal.h>
#include <sys/wait.h>
#include <unistd.h>

static struct ibv_qp_init_attr SHAPE = {.cap = {4, 4, 1, 1, 64}, .sq_sig_all = 1};

static struct rdma_cm_id *endpoint(int flags)
{
	struct rdma_addrinfo *found, hints = {.ai_flags = flags, .ai_port_space = RDMA_PS_TCP};
	struct ibv_qp_init_attr shape = SHAPE;
	struct rdma_cm_id *id;

	EXPECT(!rdma_getaddrinfo("127.0.0.1", "7471", &hints, &found) && !rdma_create_ep(&id, found, NULL, &shape));
	rdma_freeaddrinfo(found);
	EXPECT(!flags || !rdma_listen(id, 0));
	return id;
}

/* A connection to a child, which then does as it is told. Its private data says where its memory is. */
struct far {
	struct rdma_cm_id *id;
	pid_t child;
	uint64_t address, rkey;
};

static struct far meet(void (*then)(volatile char *byte))
{
	struct rdma_cm_id *listener = endpoint(RAI_PASSIVE);
	struct far far = {.child = fork()};

	if (!far.child) {
		static char byte = 'x';
		struct rdma_cm_id *id = endpoint(0);
		struct ibv_mr *mr = ibv_reg_mr(id->pd, &byte, 1, IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ);
		uint64_t where[] = {(uintptr_t)&byte, mr->rkey};
		EXPECT(!rdma_connect(id, &(struct rdma_conn_param){where, sizeof(where), 1, 1, .retry_count = 7}));
		then(&byte);
		exit(0);
	}
	EXPECT(!rdma_get_request(listener, &far.id) && far.id->event->param.conn.responder_resources == 1);
	memcpy(&far.address, far.id->event->param.conn.private_data, 16);
	EXPECT(!rdma_accept(far.id, NULL));
	rdma_destroy_ep(listener);
	return far;
}

static int write_to(struct far far, char byte)
{
	EXPECT(!rdma_post_write(far.id, NULL, &byte, 1, NULL, IBV_SEND_INLINE, far.address, far.rkey));
	return await(far.id->send_cq).status;
}

static void watch(volatile char *byte)
{
	while (*byte != 'q')
		usleep(1000);
}

/* A peer that calls nothing is read and written. */
void unattended(void)
{
	struct far far = meet(watch);
	static char byte;
	int status;

	EXPECT(!rdma_post_read(far.id, NULL, &byte, 1, rdma_reg_msgs(far.id, &byte, 1), 0, far.address, far.rkey));
	EXPECT(!await(far.id->send_cq).status && byte == 'x' && !write_to(far, 'q'));
	EXPECT(wait(&status) == far.child && !status);
}

/* As with the kernel, a process that exits disconnects. */
void peer_exits(void)
{
	struct far far = meet(watch);
	struct rdma_cm_event *event;

	EXPECT(!write_to(far, 'q') && !rdma_get_cm_event(far.id->channel, &event));
	EXPECT(event->event == RDMA_CM_EVENT_DISCONNECTED && event->id == far.id && !rdma_ack_cm_event(event));
	EXPECT(!rdma_disconnect(far.id) && write_to(far, 'y') == IBV_WC_WR_FLUSH_ERR);
	rdma_destroy_ep(far.id);
}

static void spin(volatile char *byte)
{
	struct link link = open_link(4);

	signal(SIGUSR1, exit);
	for (*byte = 's';;)
		ibv_poll_cq(link.cqs[0], 1, &(struct ibv_wc){0});
}

/* A handler that calls `exit` in the middle of one of our calls still ends the process. */
void exit_in_handler(void)
{
	for (int turn = 0, status; turn < 3; turn++) {
		struct far far = meet(spin);
		static char byte;
		struct ibv_mr *mr = rdma_reg_msgs(far.id, &byte, 1);

		for (byte = 0; byte != 's';)
			EXPECT(!rdma_post_read(far.id, NULL, &byte, 1, mr, 0, far.address, far.rkey) && !await(far.id->send_cq).status);
		EXPECT(!kill(far.child, SIGUSR1) && wait(&status) == far.child && WEXITSTATUS(status) == SIGUSR1);
	}
}

void peer_killed(void)
{
	struct far far = meet(watch);

	EXPECT(!write_to(far, 'y') && !kill(far.child, SIGKILL) && wait(NULL) == far.child);
	EXPECT(write_to(far, 'z') == IBV_WC_RETRY_EXC_ERR);
	rdma_destroy_ep(far.id);
}

static void *refuse(void *listener)
{
	struct rdma_cm_id *id;

	EXPECT(!rdma_get_request(listener, &id) && !rdma_reject(id, "go away", 8));
	rdma_destroy_ep(id);
	/* It waits here until it is cancelled. */
	rdma_get_request(listener, &id);
	return NULL;
}

void rejected(void)
{
	struct rdma_cm_id *id = endpoint(0), *listener, *second;
	char too_much[57] = {0};
	pthread_t thread;

	EXPECT(rdma_connect(id, &(struct rdma_conn_param){too_much, sizeof(too_much)}) && errno == EINVAL);
	EXPECT(rdma_connect(id, NULL) && errno == ECONNREFUSED && id->event->status == 8);
	listener = endpoint(RAI_PASSIVE);
	EXPECT(!rdma_create_id(NULL, &second, NULL, RDMA_PS_TCP));
	EXPECT(rdma_bind_addr(second, rdma_get_local_addr(listener)) && errno == EADDRINUSE);
	pthread_create(&thread, NULL, refuse, listener);
	id = endpoint(0);
	EXPECT(rdma_connect(id, NULL) && errno == ECONNREFUSED && id->event->status == 28);
	EXPECT(!strcmp(id->event->param.conn.private_data, "go away"));
	EXPECT(!pthread_cancel(thread) && !pthread_join(thread, NULL));
	rdma_destroy_ep(listener);
}

/* One thread and one channel have both ends of a thousand connections. */
void many_connections(void)
{
	enum { COUNT = 1000 };
	struct rdma_event_channel *channel = rdma_create_event_channel();
	struct rdma_cm_id *listener = endpoint(RAI_PASSIVE), *id;
	struct ibv_qp_init_attr shape = SHAPE;
	struct rdma_cm_event *event;
	int counts[32] = {0};

	shape.qp_type = IBV_QPT_RC;
	EXPECT(!rdma_migrate_id(listener, channel));
	EXPECT(shape.send_cq = shape.recv_cq = ibv_create_cq(listener->verbs, 16, NULL, NULL, 0));
	for (int at = 0; at < COUNT; at++)
		EXPECT(!rdma_create_id(channel, &id, &counts, RDMA_PS_TCP) && !rdma_resolve_addr(id, NULL, rdma_get_local_addr(listener), 2000));
	while (counts[RDMA_CM_EVENT_DISCONNECTED] < 2 * COUNT) {
		EXPECT(!rdma_get_cm_event(channel, &event) && !event->status);
		enum rdma_cm_event_type kind = event->event;
		id = event->id;
		rdma_ack_cm_event(event);
		counts[kind]++;
		if (kind == RDMA_CM_EVENT_ADDR_RESOLVED)
			EXPECT(!rdma_resolve_route(id, 2000));
		else if (kind == RDMA_CM_EVENT_ROUTE_RESOLVED)
			EXPECT(!rdma_create_qp(id, NULL, &shape) && !rdma_connect(id, NULL));
		else if (kind == RDMA_CM_EVENT_CONNECT_REQUEST)
			EXPECT(!rdma_create_qp(id, NULL, &shape) && !rdma_accept(id, NULL));
		else if (kind == RDMA_CM_EVENT_ESTABLISHED)
			EXPECT(id->context || !rdma_disconnect(id));
		else
			rdma_destroy_ep(id);
	}
	EXPECT(counts[RDMA_CM_EVENT_ESTABLISHED] == 2 * COUNT && !ibv_destroy_cq(shape.send_cq));
}

/* verbs-rules: what the stock tools never do to a card, done through libibverbs. */
#pragma once

#include <infiniband/verbs.h>
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

enum { BUFFER = 8192, QKEY = 0x11111111 };

/* One port. A rule has two: `a` sends and `b` receives. */
struct side {
	struct ibv_context *context;
	struct ibv_pd *pd;
	struct ibv_mr *mr;
	uint8_t *bytes;
	uint8_t port;
	uint16_t lid;
	/* How the other side reaches this one. */
	struct ibv_ah_attr route;
};
extern struct side a, b;

/* A queue pair at each side, and their completion queues. */
struct link {
	struct ibv_qp *from, *to;
	struct ibv_cq *sent, *received;
};

/* What is unusual about a link. */
struct shape {
	uint32_t inline_bytes;
	int sent_entries;
	struct ibv_srq *srq;
	bool datagram, receiver_stays_in_rtr;
};

__attribute__((noreturn)) void failed(const char *file, int line, const char *what);
#define EXPECT(holds) ((holds) ? (void)0 : failed(__FILE__, __LINE__, #holds))
#define MUST(call) EXPECT((call) == 0)

struct link open_link(struct shape shape);
void connect_link(struct link link, struct shape shape);
void close_link(struct link link);
void set_state(struct ibv_qp *qp, enum ibv_qp_state state);
struct ibv_sge piece(const struct side *side, uint32_t offset, uint32_t length);
/* Posts `wr`, signalled. A null `sge` makes it empty. */
void post(struct link link, struct ibv_send_wr wr, struct ibv_sge *sge);
/* Posts an empty RDMA write, which needs nothing of the peer. */
void ping(struct link link, uint64_t id);
void post_receive(struct ibv_qp *qp, uint64_t id);
/* These wait for as long as the check may take. */
struct ibv_wc await_entry(struct ibv_cq *cq, enum ibv_wc_status status);
struct ibv_async_event await_event(const struct side *side, enum ibv_event_type type);

void inline_lengths(void), huge_pages(void), many_queues(void), multicast(void);
void resize(void), overrun(void), flush(void), chains(void);
void qp_events(void), srq_events(void), migration(void);

/* What C's manual pages promise, and what no stock program tries. */
#define _GNU_SOURCE
#include <rdma/rdma_verbs.h>
#include <stdio.h>
#include <stdlib.h>

#define EXPECT(condition) \
	((condition) ? (void)0 : (fprintf(stderr, "%s:%d: not so: %s (errno %d)\n", __FILE__, __LINE__, #condition, errno), exit(1)))

#define BYTES 65536

/* Two QPs of one card that are connected, with a CQ each and one region. */
struct link {
	struct ibv_context *context;
	struct ibv_comp_channel *channel;
	struct ibv_pd *pd;
	struct ibv_cq *cqs[2];
	struct ibv_qp *qps[2];
	struct ibv_mr *mr;
	char *bytes;
};

struct link open_link(uint32_t depth);
int write_bytes(const struct link *link, uint32_t lkey, size_t from, size_t to, uint32_t length);
struct ibv_wc await(struct ibv_cq *cq);

void threads(void), refusals(void), unmapped(void), forked(void), foreign_key(void), short_receive(void);
void destroyed(void), channels(void), abort_batch(void), unattended(void), many_objects(void);
void rejected(void), peer_exits(void), exit_in_handler(void), peer_killed(void), many_connections(void);

/*
 * verbs-rules DEVICE_A PORT_A DEVICE_B PORT_B RULE...: both ends in one process.
 * On RoCE, the variable GID has the index of both ends' GID.
 */
#include "rules.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>

struct side a, b;

static const struct {
	const char *name;
	void (*check)(void);
} rules[] = {
	{"inline", inline_lengths}, {"huge-pages", huge_pages}, {"many-queues", many_queues},
	{"multicast", multicast},   {"resize", resize},         {"overrun", overrun},
	{"flush", flush},           {"qp-events", qp_events},   {"srq-events", srq_events},
	{"migration", migration},   {"chains", chains},
};

void failed(const char *file, int line, const char *what)
{
	fprintf(stderr, "%s:%d: expected %s (last error: %s)\n", basename(file), line, what,
		strerror(errno));
	exit(1);
}

static struct side open_side(const char *name, const char *port)
{
	struct side side = {.port = atoi(port)};
	struct ibv_port_attr attributes;
	struct ibv_device **device = ibv_get_device_list(NULL);

	while (device && *device && strcmp(ibv_get_device_name(*device), name))
		device++;
	EXPECT(device && *device && (side.context = ibv_open_device(*device)));
	MUST(ibv_query_port(side.context, side.port, &attributes));
	side.route.dlid = side.lid = attributes.lid;
	if (attributes.link_layer == IBV_LINK_LAYER_ETHERNET) {
		struct ibv_global_route *grh = &side.route.grh;

		EXPECT(getenv("GID"));
		side.route.is_global = true;
		*grh = (struct ibv_global_route){.sgid_index = atoi(getenv("GID")), .hop_limit = 1};
		MUST(ibv_query_gid(side.context, side.port, grh->sgid_index, &grh->dgid));
	}
	EXPECT((side.pd = ibv_alloc_pd(side.context)) && (side.bytes = calloc(1, BUFFER)));
	EXPECT(side.mr = ibv_reg_mr(side.pd, side.bytes, BUFFER,
				    IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE));
	return side;
}

int main(int count, char **words)
{
	const size_t known = sizeof(rules) / sizeof(*rules);

	EXPECT(count > 5);
	a = open_side(words[1], words[2]);
	b = open_side(words[3], words[4]);
	for (char **name = words + 5; *name; name++) {
		size_t rule = 0;

		while (rule < known && strcmp(rules[rule].name, *name))
			rule++;
		EXPECT(rule < known);
		rules[rule].check();
		printf("%s holds\n", *name);
	}
	return 0;
}

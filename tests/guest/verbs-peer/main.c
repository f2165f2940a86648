/* verbs-peer: the libibverbs end of the mixed fabric. It is the client of a guest that has no TCP. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "peer.h"

static const char usage[] =
	"Usage: verbs-peer DEVICE LID JOB\n"
	"  traffic   runs the checked traffic of tests/traffic\n"
	"  corrupt   does the same, but spoils the last byte of the last write\n"
	"  table     reads and checks the table of os-hermit/examples/table.rs";

static struct ibv_pd *open_device(const char *name)
{
	for (struct ibv_device **device = ibv_get_device_list(NULL); device && *device; device++) {
		if (strcmp(ibv_get_device_name(*device), name))
			continue;
		struct ibv_context *context = ibv_open_device(*device);
		struct ibv_pd *pd = context ? ibv_alloc_pd(context) : NULL;

		if (!pd)
			fail("cannot open %s: %m", name);
		return pd;
	}
	fail("there is no device called %s", name);
}

int main(int argc, char **argv)
{
	if (argc != 4)
		fail("%s", usage);
	char *rest, *job = argv[3];
	unsigned long lid = strtoul(argv[2], &rest, 0);

	if (*rest || lid < 1 || lid > 0xbfff)
		fail("'%s' is not a LID from 1 to 0xbfff", argv[2]);
	if (!strcmp(job, "traffic") || !strcmp(job, "corrupt"))
		traffic(open_device(argv[1]), lid, !strcmp(job, "corrupt"));
	else if (!strcmp(job, "table"))
		table(open_device(argv[1]), lid);
	else
		fail("%s", usage);
	return 0;
}

#pragma once

#include "core/backend.h"

struct ak_context {
    ak_backend backend;
    const ak_backend_table *table;
    ak_device device;
    bool checked;
};

// Replaces NULL by the default context, which a bad ATTNKIT_CPU_ISA can keep from opening.
ak_status ak_resolve_context(const ak_context **context);

// Resolves the context, and for a member of a team replaces it by a copy in `room` that has the team's threads.
ak_status ak_join_team(const ak_context **context, const ak_team *team, ak_context *room);

ak_call ak_call_on(const ak_context *context, void *stream);

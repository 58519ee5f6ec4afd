/* The fields of a chat's message. The scope "part" is for the types of the parts of its content. */
#include "lm/fields/fields.h"

#define LEAVES_OUT "0 or false leaves an assistant's turn out of the targets"

static const pli_file_field rows[] = {
    HONOURED("role", "who speaks"),
    HONOURED("content", "a text, a number, a list of text parts, or null"),
    HONOURED("from", "ShareGPT's name for the role"),
    HONOURED("value", "ShareGPT's name for the content"),
    HONOURED("reasoning_content", "given to the template, and also as thinking"),
    HONOURED("thinking", "another name for reasoning_content, and a type of part"),
    HONOURED("reasoning", "another name for reasoning_content"),
    HONOURED("tool_calls", "given to the template; the arguments may be a string of JSON"),
    HONOURED("function_call", "OpenAI's older form of tool_calls"),
    HONOURED("tool_call_id", "given to the template"),
    HONOURED("name", "given to the template"),

    HONOURED("weight", LEAVES_OUT),
    HONOURED("train", LEAVES_OUT),
    HONOURED("training", LEAVES_OUT),
    HONOURED("loss", LEAVES_OUT),
    HONOURED("loss_scale", LEAVES_OUT),
    HONOURED("loss_mask", LEAVES_OUT),
    HONOURED("step_loss_mask", LEAVES_OUT),
    HONOURED("masked", "true leaves an assistant's turn out of the targets"),
    REFUSED("train*_detail", "targets chosen by character"),
    REFUSED("loss_weight", "a turn that counts for more or less; use a weight of 0 or 1",
            .harmless = "1"),
    REFUSED("refusal", "no template writes it; make it the content"),

    HONOURED("text", "a part of the content", .scope = "part"),
    REFUSED("*image*", "images", .scope = "part"),
    REFUSED("*video*", "video", .scope = "part"),
    REFUSED("*audio*", "sound", .scope = "part"),
    REFUSED("*file", "files", .scope = "part"),
    REFUSED("image", "images"),
    REFUSED("images", "images"),
    REFUSED("audio", "sound"),

    HONOURED("*", "given to the template"),
};

const field_table message_fields = FIELD_TABLE("message", rows);

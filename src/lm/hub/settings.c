/* Finds the cache, the endpoint, the token and the time limits. */
#include "lm/hub/settings.h"

#include "base/error.h"
#include "base/file.h"
#include "base/host.h"

#include <pwd.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define WHITE_SPACE " \t\r\n"

enum { DEFAULT_TIMEOUT = 10, LONGEST_TIMEOUT = 24 * 60 * 60 };

/* An empty variable counts as unset. */
static const char *variable_or(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value && value[0] ? value : otherwise;
}

static bool is_switched_on(const char *name) {
    const char *value = variable_or(name, "");
    return strcmp(value, "1") == 0 || strcasecmp(value, "on") == 0 ||
           strcasecmp(value, "yes") == 0 || strcasecmp(value, "true") == 0;
}

static double timeout_in(const char *name) {
    double seconds = strtod(variable_or(name, ""), NULL);
    return seconds > LONGEST_TIMEOUT ? LONGEST_TIMEOUT : seconds > 0 ? seconds : DEFAULT_TIMEOUT;
}

/* Joins the two, expanding a leading "~". */
static pli_status expand(char path[static PATH_MAX], const char *start, const char *rest) {
    if (start[0] != '~' || (start[1] && start[1] != '/'))
        return path_print(path, "%s%s", start, rest);
    const char *home = variable_or("HOME", NULL);
    struct passwd entry, *user = NULL;
    char strings[PATH_MAX];
    if (!home && getpwuid_r(getuid(), &entry, strings, sizeof strings, &user) == 0 && user)
        home = user->pw_dir;
    if (!home)
        return FAIL(PLI_ERROR_IO, "there is no home folder for the hub's cache; set HF_HOME");
    return path_print(path, "%s%s%s", home, start + 1, rest);
}

/* The path that a variable gave, or else `name` in HF_HOME. */
static pli_status locate(char path[static PATH_MAX], const char *given, const char *name) {
    if (given) return expand(path, given, "");
    char home[PATH_MAX];
    const char *given_home = variable_or("HF_HOME", NULL);
    TRY(given_home ? expand(home, given_home, "")
                   : expand(home, variable_or("XDG_CACHE_HOME", "~/.cache"), "/huggingface"));
    return path_print(path, "%s/%s", home, name);
}

static pli_status set_token(hub_settings *settings, const char *text, const char *source) {
    text += strspn(text, WHITE_SPACE);
    size_t length = strcspn(text, WHITE_SPACE);
    /* A line break inside it would start a header of its own. */
    if (length >= TOKEN_BYTES || text[length + strspn(text + length, WHITE_SPACE)])
        return FAIL(PLI_ERROR_ARGUMENT, "the token in %s is not one word of under %d bytes", source,
                    TOKEN_BYTES);
    memcpy(settings->token, text, length);
    return path_print(settings->token_source, "%s", source);
}

static pli_status read_token(hub_settings *settings) {
    if (settings->offline || is_switched_on("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return PLI_OK;
    const char *name = variable_or("HF_TOKEN", NULL) ? "HF_TOKEN" : "HUGGING_FACE_HUB_TOKEN";
    const char *given = variable_or(name, NULL);
    if (given) return set_token(settings, given, name);
    char path[PATH_MAX];
    if (locate(path, variable_or("HF_TOKEN_PATH", NULL), "token") != PLI_OK ||
        access(path, R_OK) != 0)
        return PLI_OK;
    text_buffer contents = {0};
    pli_status status = file_read(path, &contents);
    if (status == PLI_OK) status = set_token(settings, text_string(&contents), path);
    text_free(&contents);
    return status;
}

pli_status hub_settings_read(hub_settings *settings) {
    *settings = (hub_settings){
        .offline = is_switched_on("HF_HUB_OFFLINE") || is_switched_on("TRANSFORMERS_OFFLINE") ||
                   host_settings().no_disk_writes,
        .lookup_timeout = timeout_in("HF_HUB_ETAG_TIMEOUT"),
        .stall_timeout = timeout_in("HF_HUB_DOWNLOAD_TIMEOUT"),
        .certificate_file = variable_or("CURL_CA_BUNDLE", variable_or("SSL_CERT_FILE", NULL)),
        .certificate_folder = variable_or("SSL_CERT_DIR", NULL),
    };
    const char *cache = variable_or("HF_HUB_CACHE", variable_or("HUGGINGFACE_HUB_CACHE", NULL));
    TRY(locate(settings->cache, cache, "hub"));
    TRY(path_print(settings->endpoint, "%s", variable_or("HF_ENDPOINT", "https://huggingface.co")));
    for (size_t end = strlen(settings->endpoint); end > 0 && settings->endpoint[end - 1] == '/';)
        settings->endpoint[--end] = '\0';
    return read_token(settings);
}

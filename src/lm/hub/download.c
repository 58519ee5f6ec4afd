/* Resumes, retries and verifies a download, hashing the bytes as they arrive. */
#include "lm/hub/download.h"

#include "base/error.h"
#include "base/file.h"
#include "lm/hub/digest.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

typedef struct {
    const remote_file *file;
    const pli_hub_options *options;
    char partial_path[PATH_MAX];
    int descriptor;
    int64_t done; /* bytes on disk, all of them in `hash` */
    digest hash;
    bool body_has_begun;
} transfer;

static void report_progress(const transfer *job) {
    if (job->options->progress)
        job->options->progress(job->options->progress_context, job->file->name, job->done,
                               job->file->size);
}

static void reset_hash(transfer *job) {
    job->done = 0;
    job->hash =
        is_hex(job->file->etag, SHA1_DIGITS) ? digest_git_blob(job->file->size) : digest_sha256();
}

static pli_status start_over(transfer *job) {
    reset_hash(job);
    return ftruncate(job->descriptor, 0) == 0 ? PLI_OK : file_fail("write", job->partial_path);
}

/* A mirror may send an ETag that is no hash. Then only the size can be checked. */
static bool has_hash(const remote_file *file) {
    return is_hex(file->etag, SHA1_DIGITS) || is_hex(file->etag, SHA256_DIGITS);
}

static pli_status resume(transfer *job) {
    if (!has_hash(job->file)) return start_over(job);
    reset_hash(job);
    char block[32 << 10];
    for (ssize_t got; (got = read(job->descriptor, block, sizeof block)) != 0; job->done += got) {
        if (got < 0) return file_fail("read", job->partial_path);
        digest_add(&job->hash, block, (size_t)got);
    }
    return job->done > job->file->size ? start_over(job) : PLI_OK;
}

static pli_status receive(void *context, const http_reply *reply, const char *bytes,
                          size_t length) {
    transfer *job = context;
    if (!job->body_has_begun) {
        job->body_has_begun = true;
        int64_t start = reply->status == 206 ? reply->range_start : 0;
        if (start == 0) TRY(start_over(job));
        if (start != job->done)
            return FAIL(PLI_ERROR_FORMAT, "the server sent another part than was asked for");
    }
    if ((int64_t)length > job->file->size - job->done)
        return FAIL(PLI_ERROR_FORMAT,
                    "the server sent more than the %" PRId64 " bytes it announced",
                    job->file->size);
    while (length > 0) {
        ssize_t written = write(job->descriptor, bytes, length);
        if (written < 0 && errno == EINTR) continue;
        if (written < 0) return file_fail("write", job->partial_path);
        digest_add(&job->hash, bytes, (size_t)written);
        job->done += written;
        bytes += written;
        length -= (size_t)written;
    }
    if (job->done < job->file->size) report_progress(job); /* the last report waits for the hash */
    return PLI_OK;
}

static pli_status receive_rest(http_client *client, transfer *job) {
    int64_t furthest = job->done;
    for (int failures = 0; job->done < job->file->size;) {
        http_request request = {.purpose = HTTP_DOWNLOAD,
                                .url = job->file->url,
                                .offset = job->done,
                                .receive = receive,
                                .context = job};
        http_reply reply;
        job->body_has_begun = false;
        pli_status status = http_send(client, &request, &reply);
        if (reply.status == 416) return FAIL(PLI_ERROR_FORMAT, "the server refused to resume");
        if (status != PLI_OK && reply.retries == 0) return status;
        if (job->done > furthest) { /* a connection may keep breaking while it makes progress */
            furthest = job->done;
            failures = 0;
        } else if (status == PLI_OK) {
            return FAIL(PLI_ERROR_FORMAT,
                        "the server sent %" PRId64 " of the %" PRId64 " bytes it announced",
                        job->done, job->file->size);
        } else if (!http_wait_to_retry(&reply, &failures)) {
            return status;
        }
    }
    return PLI_OK;
}

/* PLI_ERROR_FORMAT means that the bytes on disk are not worth keeping. */
static pli_status receive_and_verify(http_client *client, transfer *job) {
    TRY(receive_rest(client, job));
    char found[SHA256_DIGITS + 1];
    digest_finish(&job->hash, found);
    if (!has_hash(job->file) || strcmp(found, job->file->etag) == 0) return PLI_OK;
    return FAIL(PLI_ERROR_FORMAT, "the download is damaged: its hash is %s, not %s", found,
                job->file->etag);
}

static pli_status complete(http_client *client, transfer *job, const char *path) {
    TRY(resume(job));
    if (job->done < job->file->size) report_progress(job);
    pli_status status = receive_and_verify(client, job);
    if (status == PLI_ERROR_FORMAT) {
        pli_report(PLI_LOG_WARNING, "%s: %s; starting over", job->file->name, pli_last_error());
        TRY(start_over(job));
        status = receive_and_verify(client, job);
    }
    TRY(status);
    if (fsync(job->descriptor) != 0 || rename(job->partial_path, path) != 0)
        return file_fail("write", path);
    report_progress(job);
    return PLI_OK;
}

pli_status download_file(http_client *client, const remote_file *file, const char *path,
                         const pli_hub_options *options) {
    transfer job = {.file = file, .options = options};
    /* Python's tools clean up names that end this way, and never write to this one. */
    TRY(path_print(job.partial_path, "%s.pliant.incomplete", path));
    TRY(path_make_parents(path));
    job.descriptor = open(job.partial_path, O_RDWR | O_CREAT | O_APPEND | O_CLOEXEC, 0666);
    if (job.descriptor < 0) return file_fail("write", job.partial_path);
    pli_status status = complete(client, &job, path);
    if (status == PLI_ERROR_FORMAT || (status != PLI_OK && job.done == 0)) unlink(job.partial_path);
    close(job.descriptor);
    return status;
}

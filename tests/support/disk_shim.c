/* Preloaded into a node, it stands between it and the disk.
 *
 * Each sync of a file under $DISK_WATCHED copies the file, or a folder's list of names, to $DISK_SYNCS, and
 * then adds a line to $DISK_SYNCS/log. While $DISK_SYNCS/slow exists, no such sync ends.
 */
#define _GNU_SOURCE
#include <dirent.h>
#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/sendfile.h>
#include <sys/stat.h>
#include <unistd.h>

static int counter;

static void copy(int fd, const char *link, const struct stat *about, int out) {
    if (S_ISDIR(about->st_mode)) {
        DIR *folder = opendir(link);
        for (struct dirent *entry; (entry = readdir(folder));)
            if (entry->d_name[0] != '.' && (entry->d_type == DT_DIR || entry->d_type == DT_REG))
                dprintf(out, "%s %lu %s\n", entry->d_type == DT_DIR ? "folder" : "file", entry->d_ino, entry->d_name);
        closedir(folder);
        return;
    }
    /* To open and close the database would drop SQLite's locks on it. Only a write-only file needs that. */
    int in = (fcntl(fd, F_GETFL) & O_ACCMODE) == O_WRONLY ? open(link, O_RDONLY) : fd;
    for (off_t at = 0; sendfile(out, in, &at, 1 << 24) > 0;) {}
    if (in != fd) close(in);
}

int fsync(int fd) {
    const char *watched = getenv("DISK_WATCHED"), *syncs = getenv("DISK_SYNCS");
    char link[64], path[PATH_MAX] = "", name[64], file[PATH_MAX];
    struct stat about;
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (!watched || readlink(link, path, sizeof path - 1) < 0 || strncmp(path, watched, strlen(watched))) return 0;
    fstat(fd, &about);
    snprintf(name, sizeof name, "%d-%d", getpid(), __sync_add_and_fetch(&counter, 1));
    snprintf(file, sizeof file, "%s/%s", syncs, name);
    int out = open(file, O_WRONLY | O_CREAT | O_CLOEXEC, 0600);
    copy(fd, link, &about, out);
    close(out);
    snprintf(file, sizeof file, "%s/slow", syncs);
    while (!access(file, F_OK)) usleep(2000);
    snprintf(file, sizeof file, "%s/log", syncs);
    out = open(file, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    dprintf(out, "sync %lu %s\n", about.st_ino, name);
    close(out);
    return 0;
}

int fdatasync(int fd) { return fsync(fd); }

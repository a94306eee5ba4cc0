"""Turn a title into the last part of a URL."""

import argparse
import re


def slugify(title):
    words = re.findall(r"[a-z0-9]+", title.lower())
    return "-".join(words)


def main():
    parser = argparse.ArgumentParser(prog="slugs", description=__doc__)
    parser.add_argument("title")
    print(slugify(**vars(parser.parse_args())))


if __name__ == "__main__":
    main()

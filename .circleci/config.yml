version: 2.1

jobs:
  test:
    docker:
      - image: python:3.11-bookworm
    resource_class: large
    steps:
      - checkout
      - run: .ci/install test cluster
      - run: make lint
      # Only tests of the real scans, which may not be shared, are skipped. A missing program fails.
      - run: CONNECTOMAP_TEST_DATA_OPTIONAL=1 make test
      - run: make test-faults test-cluster test-install

  image:
    machine:
      image: ubuntu-2404:current
    resource_class: large
    steps:
      - checkout
      - run:
          name: Install Apptainer
          command: |
            sudo add-apt-repository --yes ppa:apptainer/ppa
            sudo apt-get install --yes apptainer
      - run:
          command: make test-containers IMAGE="${DOCKER_REPOSITORY:-connectomap}:${CIRCLE_TAG:-test}"
          no_output_timeout: 30m
      - when:
          condition: << pipeline.git.tag >>
          steps:
            - run:
                name: Publish
                command: |
                  echo "$DOCKER_TOKEN" | docker login --username "$DOCKER_USER" --password-stdin
                  make publish IMAGE="$DOCKER_REPOSITORY:$CIRCLE_TAG"

workflows:
  build:
    jobs:
      - test:
          filters: &also_on_tags
            tags:
              only: /^\d+\.\d+\.\d+$/
      - image:
          requires: [test]
          filters: *also_on_tags
